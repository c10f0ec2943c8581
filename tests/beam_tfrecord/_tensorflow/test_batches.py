import json

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

import beam_tfrecord as bt
from beam_tfrecord.tfdata import feature_spec, load
from conversions import on_threads
from helpers import examples, parquet, side_by_side
from servers import free_port


@pytest.mark.parametrize("ragged", ["padded", "offsets"])
def test_the_batches_are_the_loaders(ragged):
    columns = {
        "id": [1, 2, 3],
        "tip": [0.0, None, 1.5],
        "name": ["a\0", None, ""],
        "words": [["x"], ["y", "zz"], []],
        "items": [[7, 8], [], None],
        "image": [np.arange(6, dtype=np.uint8)] * 3,
        "steps": [[["a", "b"], []], [["c"]], None],
        "pairs": pa.array([[[1, 2], [3, 4]], [], []], pa.list_(pa.list_(pa.int64(), 2))),
    }
    options = {"cast": {"image": "raw"}, "shapes": {"image": [2, 3]}}
    options["sequence_columns"] = ["steps", "pairs"]
    on_threads(parquet("in.parquet", columns), "o/x.gz", manifest=True, **options)
    dataset = load("o", 2, ragged=ragged)
    assert len(dataset) == 2 and dataset.element_spec["image"] == tf.TensorSpec(
        [None, 2, 3], tf.uint8
    )
    for ours, expected in zip(
        dataset.as_numpy_iterator(), bt.ExampleLoader("o", 2, ragged=ragged), strict=True
    ):
        assert {name: ours[name].tolist() for name in ours} == {
            name: expected[name].tolist() for name in expected
        }


def test_labels_and_epochs():
    path = examples("x.zst", id=range(50), y=[1.5, None] * 25)
    dataset = load(path, 50, label="y", columns=["id"], defaults={"y": -1}, shuffle=True)
    [(first, labels)], [(second, _)] = dataset.as_numpy_iterator(), dataset.as_numpy_iterator()
    assert list(first) == ["id"] and labels.tolist() == [
        -1 if row % 2 else 1.5 for row in first["id"]
    ]
    assert first["id"].tolist() != second["id"].tolist() and sorted(second["id"]) == list(range(50))
    assert load(path, 8, label=["id"], drop_remainder=True).element_spec[1] == {
        "id": tf.TensorSpec([8], tf.int64)
    }
    for label, message in (("y", "may be missing"), ("Y", 'Did you mean "y"')):
        with pytest.raises(bt.OptionError, match=message):
            load(path, 8, label=label)


def test_workers_stay_in_one_epoch_though_one_looks_at_a_batch():
    for number in range(40):
        examples(f"o/{number}.zst", id=range(50 * number, 50 * number + 50))
    options = {"shuffle": True, "worker_count": 2, "shuffle_bytes": 2000}
    shares, orders = [load("o", 20, worker_index=index, **options) for index in (0, 1)], []
    next(iter(shares[0]))
    for _ in range(2):
        orders.append([row for own in shares for batch in own for row in batch["id"].numpy()])
        assert sorted(orders[-1]) == list(range(2000))
    assert orders[0] != orders[1]


def test_from_parquet_to_a_fitted_keras_model():
    x = np.random.default_rng(0).normal(size=(512, 2))
    table = {"point": [{"x": row} for row in x], "y": x @ [3, -2]}
    on_threads(parquet("in.parquet", table), "o/x@2.zst", manifest=True, separator="_")
    inputs = {"point_x": tf.keras.Input((2,), name="point_x")}
    model = tf.keras.Model(inputs, tf.keras.layers.Dense(1)(inputs["point_x"]))
    model.compile(tf.keras.optimizers.SGD(0.2), "mse")
    history = model.fit(load("o", 32, label="y", shuffle=True), epochs=3, verbose=0)
    assert history.params["steps"] == 16
    assert model.get_weights()[0].ravel() == pytest.approx([3, -2], abs=0.01)


def test_a_restart_goes_on_with_the_next_epoch_of_a_mix():
    mix = {examples("a", id=range(90)): 0.9, examples("b", id=range(100, 200)): 0.1}
    passes = load(mix, 100, shuffle=True)
    [first], [second] = passes, passes
    [restarted] = load(mix, 100, shuffle=True, initial_epoch=1)
    assert first["id"].numpy().tolist() != second["id"].numpy().tolist()
    assert np.array_equal(second["id"], restarted["id"]) and sum(first["id"].numpy() >= 100) == 10


def test_an_empty_batch_has_the_usual_keys_and_ranks():
    path = examples("x", id=[1], words=[["a"]], pair=[[1, 2]])
    [batch] = load(path, 4, worker_index=1, worker_count=2, shapes={"words": [None]})
    shapes = {name: list(tensor.shape) for name, tensor in batch.items()}
    assert shapes == {"id": [0], "words": [0, 0], "words_lengths": [0], "pair": [0, 2]}


def test_a_shape_pins_the_spec_whatever_the_data_holds():
    on_threads(parquet("in.parquet", {"x": [[1, 2], None]}), "o/x", manifest=True)
    assert feature_spec("o", shapes={"x": [2]}) == {"x": tf.io.FixedLenFeature([2], tf.int64)}


WORKER = """
import json, tensorflow as tf
from beam_tfrecord import tfdata

strategy = tf.distribute.MultiWorkerMirroredStrategy()
index = strategy.cluster_resolver.task_id

def epochs(**options):
    dataset = tfdata.load("x.zst", 10, shuffle=True, **options).map(lambda batch: batch["id"])
    if index == 0:
        next(iter(dataset))
    shared = strategy.experimental_distribute_dataset(dataset)
    local = strategy.experimental_local_results
    return [[int(row) for batch in shared for row in local(batch)[0]] for _ in range(2)]

print(json.dumps(epochs() + epochs(worker_index=index, worker_count=2)))
"""


@pytest.mark.system
def test_the_workers_of_a_strategy_see_each_record_once():
    examples("x.zst", id=range(401))
    cluster = {"worker": [f"127.0.0.1:{free_port()}" for _ in range(2)]}
    settings = ({"cluster": cluster, "task": {"type": "worker", "index": n}} for n in range(2))
    first, second = side_by_side(WORKER, [{"TF_CONFIG": json.dumps(own)} for own in settings])
    for own, other in zip(first, second, strict=True):
        assert sorted(own + other) == list(range(401))
    assert first[0] != first[1] and first[2] != first[3]


@pytest.mark.parametrize(
    "columns", [{}, {"text": [""] * 300}, {"text": ["a" * n for n in range(300)]}]
)
def test_many_batches_of_any_sizes_cross_whole(columns):
    path = examples("x", id=range(300), items=[[1.5] * (n % 50) for n in range(300)], **columns)
    for ours, expected in zip(
        load(path, 3).as_numpy_iterator(), bt.ExampleLoader(path, 3), strict=True
    ):
        assert {name: ours[name].tolist() for name in ours} == {
            name: expected[name].tolist() for name in expected
        }
