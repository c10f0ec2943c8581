"""Parses tf.Example and tf.SequenceExample records into columns. wire.pxd draws the layout.

A record takes two steps. The first finds the last entry of each key, since that one wins. The
second parses those that are wanted and appends their values. With all keys wanted, a record is
refused whenever protobuf would refuse it. The values of other keys are neither parsed nor checked.

Most files keep their keys in one order. A few records show that order, and the rest then take both
steps a tile at a time and a column at a time, as tiles.pxd draws. Any that do not fit go one by one.
"""

import os

cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t
from libc.stdlib cimport free, malloc, realloc
from libc.string cimport memcpy, memset

from .buffers cimport Records, borrow_new, borrow_records, copy_bytes, load64, prefetch, store64
from .columns cimport *
from .entries cimport *
from .grammar cimport *
from .key_table cimport Key, KeyTable, Slot, find_slot, make_room, same_key
from .tiles cimport *
from .varints cimport take_varints
from .wire cimport *

cdef enum:
    MAX_FEATURES = 100_000
    # Each column has an offset for every row, so rare names cost far more than their bytes.
    # By default, columns times rows may reach FREE_CELLS plus CELLS_PER_INPUT_BYTE for each byte.
    FREE_CELLS = 1 << 26
    CELLS_PER_INPUT_BYTE = 16
    LEARNING_ROWS = 4
    # A tile tries every key on every record, which pays only if most records have a good share.
    MAX_TILED_COLUMNS = 8192
    MIN_TILED_BYTES_PER_CELL = 4

cdef uint64_t SEED = int.from_bytes(os.urandom(8), "little")


class Malformed(Exception):
    """A record is no Example. Arguments: its row, and the feature name at fault, if one is."""


class WrongKind(Exception):
    """A feature has an unexpected kind. Arguments: row, name, kind found and kind expected."""


class HasFeatureLists(Exception):
    """A record read as an Example has feature lists. The argument is its row."""


class TooManyFeatures(Exception):
    """The batch has too many different names. Arguments: the row, and their number so far."""


cdef inline Cursor record_at(Records records, int64_t row) noexcept nogil:
    return Cursor(records.data + records.offsets[row], records.data + records.offsets[row + 1])


@cython.final
cdef class Decoder:
    """The state of decoding one batch of records."""

    cdef Records records
    cdef int64_t row
    cdef bint sequences
    cdef bint discover     # no names were asked for, so all are wanted
    cdef int64_t max_cells # limits the names that are discovered
    cdef KeyTable table
    cdef Column* columns   # column 0 stands for the start of a record, and for ignored names
    cdef int32_t count
    cdef int32_t capacity
    cdef int32_t previous
    cdef int32_t first_in_row
    cdef Growable scratch
    cdef Found* found      # for each column
    cdef int32_t found_capacity
    cdef bint in_tile
    cdef object allocate
    cdef list buffers
    cdef list keep

    def __dealloc__(self):
        free(self.columns)
        free(self.found)
        free(self.table.slots)

    cdef int malformed(self) except -1 with gil:
        raise Malformed(self.row)

    cdef int bad_name(self, Key key) except -1 with gil:
        raise Malformed(self.row, key.name[:key.size])

    cdef int wrong_kind(self, Column* column, int kind) except -1 with gil:
        raise WrongKind(self.row, column.key.name[:column.key.size], kind, column.kind)

    cdef int refuse(self, bint too_many) except -1 with gil:
        raise TooManyFeatures(self.row, self.count) if too_many else HasFeatureLists(self.row)

    # Memory

    cdef inline int reserve(self, Growable* buffer, int64_t extra) except -1 nogil:
        if buffer.size + extra > buffer.capacity:
            self.grow(buffer, buffer.size + extra)
        return 0

    cdef int grow(self, Growable* buffer, int64_t needed) except -1 with gil:
        """Enlarges a buffer to what the whole batch should need, judging by the part read."""
        cdef const int64_t* offsets = self.records.offsets
        cdef int64_t done = min(self.row + 1, self.records.count)
        cdef double whole = offsets[self.records.count] - offsets[0] + 16.0 * self.records.count
        cdef double share = (offsets[done] - offsets[0] + 16.0 * done + 1) / (whole + 1)
        cdef int64_t capacity = max(<int64_t>(1.125 * needed / share), 2 * buffer.capacity) + 64
        owner = self.allocate(capacity)
        cdef uint8_t* data = borrow_new(owner, capacity, [])
        if buffer.owner:
            memcpy(data, buffer.data, buffer.size)
            self.buffers[buffer.owner] = owner
        else:
            buffer.owner = len(self.buffers)
            self.buffers.append(owner)
        buffer.data, buffer.capacity = data, capacity
        return 0

    cdef int pad(self, Level* level, int64_t length) except -1 nogil:
        """Adds absent items up to `length`, and makes room for one more."""
        cdef int64_t i, missing = length - level.length
        if level.offsets.size == 0:
            self.reserve(&level.offsets, 8 * level.length + 8)
            self.reserve(&level.present, level.length + 1)
            for i in range(level.length + 1):
                push64(&level.offsets, i)
            memset(level.present.data, 1, level.length)
            level.present.size = level.length
        self.reserve(&level.offsets, 8 * missing + 8)
        self.reserve(&level.present, missing + 1)
        cdef uint8_t* out = level.offsets.data + level.offsets.size
        cdef int64_t end = load64(out - 8)
        for i in range(missing):
            store64(out + 8 * i, end)
        memset(level.present.data + level.length, 0, missing)
        level.offsets.size += 8 * missing
        level.present.size = level.length = length
        return 0

    cdef inline int add_item(self, Level* level, int64_t index, int64_t end) except -1 nogil:
        """Adds item `index`, whose children end at `end`. Any items skipped are absent."""
        cdef int64_t length = level.length, used = level.offsets.size
        if used or index != length or end != index + 1:
            if index != length or used + 8 > level.offsets.capacity or index >= level.present.capacity:
                self.pad(level, index)
                used = level.offsets.size
            level.offsets.size, level.present.size = used + 8, index + 1
            store64(level.offsets.data + used, end)
            level.present.data[index] = 1
        level.length = index + 1
        return 0

    # Step one: find each key's last entry

    cdef int32_t add_column(self, Key key, bint wanted) except -1 nogil:
        cdef Column* columns
        if self.count == self.capacity:
            columns = <Column*>realloc(self.columns, (2 * self.count + 64) * sizeof(Column))
            if columns == NULL:
                raise MemoryError
            self.columns, self.capacity = columns, 2 * self.count + 64
        cdef Column* column = &self.columns[self.count]
        memset(column, 0, sizeof(Column))
        column.key, column.wanted, column.last_row = key, wanted, -1
        self.count += 1
        return self.count - 1

    cdef int32_t look_up(self, Key key, bint asked_for) except -1 nogil:
        """Returns a key's column number, adding a column if it is new, or 0 if it is ignored."""
        if not make_room(&self.table):
            raise MemoryError
        cdef Slot* slot = find_slot(&self.table, &key)
        if slot.key.name != NULL:
            return slot.number
        if not is_utf8(name_of(&key)):
            self.bad_name(key)
        if self.discover:
            if self.count > MAX_FEATURES or self.count * self.records.count > self.max_cells:
                self.refuse(True)
        elif self.count > MAX_FEATURES and not asked_for:
            return 0
        slot.number = self.add_column(key, self.discover or asked_for)
        slot.key = key
        self.table.count += 1
        return slot.number

    cdef int find_entries(self, Cursor entries, bint is_list) except -1 nogil:
        cdef Cursor entry, value
        cdef int64_t tag, values
        cdef int32_t number, previous = self.previous
        cdef Key key
        cdef Column* column
        key.is_list = is_list
        while entries.at < entries.end:
            tag = take_field(&entries, &entry)
            if tag != ENTRY_TAG:
                if tag < 0:
                    self.malformed()
                continue
            values = 1
            if not take_short_entry(entry, &key, &value):
                values = take_any_entry(entry, &key, &value)
                if values != 1:
                    self.check_unusual_entry(entry, key, values)

            # Most files keep one order of keys, which saves the look-up.
            number = self.columns[previous].successor
            if not same_key(&self.columns[number].key, &key):
                number = self.columns[number].successor  # One key may be left out, for a null.
                if not same_key(&self.columns[number].key, &key):
                    number = self.look_up(key, False)
                    self.columns[previous].successor = number
            previous = number
            column = &self.columns[number]
            if column.wanted:
                if column.last_row != self.row:
                    column.last_row = self.row
                    column.next_in_row = self.first_in_row
                    self.first_in_row = number
                elif not column.merged and not is_valid_value(column.value, is_list):
                    self.malformed()
                column.merged = values > 1
                column.value = entry if values > 1 else value
        self.previous = previous
        return 0

    cdef int check_unusual_entry(self, Cursor entry, Key key, int64_t values) except -1 nogil:
        """Checks an entry with no value, or with several, each of which must be whole by itself."""
        if values < 0 or values == 0 and is_nested_entry(name_of(&key)):
            self.malformed()
        if values > 1 and not is_valid_message(entry, LIST_ENTRY if key.is_list else ENTRY):
            self.malformed()
        return 0

    # Step two: append the values

    cdef int merge_values(self, Column* column) except -1 nogil:
        """Joins the several values of one entry, which is how protobuf merges them."""
        cdef Cursor entry = column.value, part
        self.scratch.size = 0
        self.reserve(&self.scratch, entry.end - entry.at)
        while entry.at < entry.end:
            if take_field(&entry, &part) == VALUE_TAG:
                memcpy(self.scratch.data + self.scratch.size, part.at, part.end - part.at)
                self.scratch.size += part.end - part.at
        column.value = Cursor(self.scratch.data, self.scratch.data + self.scratch.size)
        return 0

    cdef int append_run(self, Column* column, Cursor run) except -1 nogil:
        """Appends one field of a list: packed numbers, a lone number, or one bytes value."""
        cdef int64_t size = run.end - run.at, count = 1
        cdef Growable* values = &column.values
        if column.kind == INT64:
            self.reserve(values, 8 * size + 8)
            count = take_varints(run, values.data + values.size)
            size = 8 * count
        else:
            self.reserve(values, size + 1)
            copy_bytes(values.data + values.size, run.at, size)
            if column.kind == FLOAT:
                count = -1 if size & 3 else size >> 2
            else:
                self.reserve(&column.byte_offsets, 16 if column.count == 0 else 8)
                if column.count == 0:
                    push64(&column.byte_offsets, 0)
                push64(&column.byte_offsets, values.size + size)
        if count < 0:
            self.malformed()
        values.size += size
        column.count += count
        return 0

    cdef int append_list(self, Column* column, Cursor items) except -1 nogil:
        cdef Cursor run
        cdef int64_t tag
        while items.at < items.end:
            tag = take_field(&items, &run)
            if tag < 0:
                self.malformed()
            if (tag == LIST_TAG or tag == LONE_INT64_TAG and column.kind == INT64
                    or tag == LONE_FLOAT_TAG and column.kind == FLOAT):
                self.append_run(column, run)
        return 0

    cdef inline int append_feature(self, Column* column, Cursor feature, int64_t cell) except -1 nogil:
        if not is_short_run(feature, column.kind):
            return self.append_any_feature(column, feature, cell)
        cdef Cursor run = Cursor(feature.at + 4, feature.end)
        if not append_one_value(column, run):
            self.append_run(column, run)
        return self.add_item(&column.cells, cell, column.count)

    cdef int append_any_feature(self, Column* column, Cursor feature, int64_t cell) except -1 nogil:
        cdef Cursor rest = feature, items
        cdef const uint8_t* field
        cdef int64_t tag, kind = NO_KIND
        # The kinds are a oneof: lists of one kind add up, and another kind starts afresh.
        while rest.at < rest.end:
            field = rest.at
            tag = take_field(&rest, &items)
            if tag < 0:
                self.malformed()
            if tag & 7 == DELIMITED and tag >> 3 <= INT64 and tag >> 3 != kind:
                if kind != NO_KIND and not is_valid_message(Cursor(feature.at, field), FEATURE):
                    self.malformed()
                kind, feature.at = tag >> 3, field
        if kind == NO_KIND:
            return 0
        if kind != column.kind:
            if column.kind != NO_KIND:
                self.wrong_kind(column, kind)
            column.kind = kind
        while feature.at < feature.end:
            if take_field(&feature, &items) == kind << 3 | DELIMITED:
                self.append_list(column, items)
        return self.add_item(&column.cells, cell, column.count)

    cdef int append_steps(self, Column* column) except -1 nogil:
        cdef Cursor steps = column.value, feature
        cdef int64_t tag, step = column.cells.length
        while steps.at < steps.end:
            tag = take_field(&steps, &feature)
            if tag == STEP_TAG:
                self.append_feature(column, feature, step)
                step += 1
            elif tag < 0:
                self.malformed()
        if step != column.cells.length:
            self.pad(&column.cells, step)
        return self.add_item(&column.rows, self.row, step)

    cdef int decode_record(self, Cursor record) except -1 nogil:
        cdef Cursor body
        cdef int64_t tag
        cdef Column* column
        self.previous = self.first_in_row = 0
        while record.at < record.end:
            tag = take_field(&record, &body)
            if tag == FEATURES_TAG or tag == FEATURE_LISTS_TAG and self.sequences:
                self.find_entries(body, tag == FEATURE_LISTS_TAG)
            elif tag == FEATURE_LISTS_TAG and holds_feature_lists(body):
                self.refuse(False)
            elif tag < 0:
                self.malformed()
        cdef int32_t number = self.first_in_row
        while number:
            column = &self.columns[number]
            if column.merged:
                self.merge_values(column)
            if column.key.is_list:
                self.append_steps(column)
            else:
                self.append_feature(column, column.value, self.row)
            number = column.next_in_row
        return 0

    # Both steps, for a tile

    cdef int learn_order(self, Cursor record) except -1 nogil:
        """Takes the order of the keys from a record that has been decoded."""
        cdef Cursor entries, entry, value
        cdef Key key
        cdef int32_t number, previous = 0
        key.is_list = False
        if take_field(&record, &entries) == FEATURES_TAG:
            while take_field(&entries, &entry) == ENTRY_TAG:
                take_any_entry(entry, &key, &value)
                if number := self.look_up(key, False):
                    previous = follow_order(self.columns, previous, number, self.row)
        return 0

    cdef int64_t find_tile(self) except -1 nogil:
        """Fills `found` for the next records, and returns how many of them fit the usual order."""
        cdef const int64_t* offsets = self.records.offsets
        cdef int64_t row = self.row, limit = offsets[self.records.count] - TILE_MARGIN
        cdef Tile tile
        tile.count = 0
        while tile.count < TILE_ROWS and row < self.records.count and offsets[row + 1] <= limit:
            if not add_to_tile(&tile, record_at(self.records, row)):
                break
            row += 1
        cdef int64_t cells = tile.count * (self.count - 1), size = offsets[row] - offsets[self.row]
        if not cells or self.count > MAX_TILED_COLUMNS or size < cells * MIN_TILED_BYTES_PER_CELL:
            return 0
        tile.ahead, tile.stride = <uintptr_t>(self.records.data + offsets[row]), min(size // cells + 1, 64)
        if self.found_capacity < self.count:
            free(self.found)
            self.found, self.found_capacity = <Found*>malloc(self.capacity * sizeof(Found)), self.capacity
            if self.found == NULL:
                raise MemoryError
        cdef int32_t number = 0
        while number := self.columns[number].after:
            if self.columns[number].wanted:
                take_key(&tile, &self.columns[number].key, &self.found[number])
            else:
                skip_key(&tile, &self.columns[number].key, &self.found[number])
        return finished_rows(&tile)

    cdef int add_scalar_items(self, Level* level, int64_t first, int64_t count, uint64_t present) except -1 nogil:
        """Adds `count` items from `first` on. Those whose bit is set have one child."""
        cdef int64_t i, end
        if level.offsets.size or level.length != first or count_ones(present) != count:
            self.pad(level, first)
            self.reserve(&level.offsets, 8 * count)
            self.reserve(&level.present, count)
            end = load64(level.offsets.data + 8 * first)
            fill_level(level.offsets.data + 8 * first + 8, level.present.data + first, end, count, present)
            level.offsets.size, level.present.size = 8 * (first + count + 1), first + count
        level.length = first + count
        return 0

    cdef int append_found(self, Column* column, const Found* found, int64_t first, int64_t rows) except -1 nogil:
        cdef uint64_t present = found.rows << (64 - rows) >> (64 - rows)
        cdef int64_t i, size = 0, count = count_ones(present)
        if count:
            column.last_row = first
        if count and column.count and found.values[0].end - found.values[0].at < 0x80:
            if column.kind == BYTES:
                for i in range(count):
                    size += max(found.values[i].end - found.values[i].at - 4, 0)
                self.reserve(&column.byte_offsets, 8 * count)
            else:
                size = count * (8 if column.kind == INT64 else 4)
            self.reserve(&column.values, size + 16)
            if append_scalars(column, found.values, count):
                return self.add_scalar_items(&column.cells, first, rows, present)
        for i in range(count):
            self.append_feature(column, found.values[i], first + trailing_zeros(present))
            present &= present - 1
        return 0

    cdef int64_t decode_tile(self) except -1 nogil:
        """Decodes the next records, as far as they fit the usual order, and returns how many."""
        cdef int64_t first = self.row, rows = self.find_tile()
        cdef int32_t number = 0
        if rows:
            self.row, self.in_tile = first + rows - 1, True  # `grow` goes by the row.
            while number := self.columns[number].after:
                if self.columns[number].wanted:
                    self.append_found(&self.columns[number], &self.found[number], first, rows)
            self.row, self.in_tile = first + rows, False
        return rows

    cdef int decode_all(self, bint use_tiles) except -1 nogil:
        cdef int64_t end, one_by_one = LEARNING_ROWS if use_tiles else self.records.count
        while self.row < self.records.count:
            end = self.row + one_by_one
            while self.row < min(end, self.records.count):
                self.decode_record(record_at(self.records, self.row))
                if use_tiles and (self.row < end - one_by_one + LEARNING_ROWS):
                    self.learn_order(record_at(self.records, self.row))
                self.row += 1
            one_by_one *= 2  # So records that fit no order waste few tiles.
            while self.decode_tile() == TILE_ROWS:
                one_by_one = LEARNING_ROWS
        return 0

    # Results

    cdef export(self, Growable* buffer):
        return memoryview(self.buffers[buffer.owner])[:buffer.size]

    cdef export_level(self, Level* level, int64_t length):
        if level.length != length:
            self.pad(level, length)
        if level.offsets.size == 0:
            return length, None, None
        return length, self.export(&level.offsets), self.export(&level.present)

    cdef export_column(self, Column* column):
        if column.key.is_list:
            levels = [
                self.export_level(&column.rows, self.records.count),
                self.export_level(&column.cells, column.cells.length),
            ]
        else:
            levels = [self.export_level(&column.cells, self.records.count)]
        return (
            column.key.name[:column.key.size], column.kind, column.count,
            self.export(&column.values), self.export(&column.byte_offsets), levels,
        )


def decode_records(offsets, data, list wanted, bint sequences, allocate, max_cells=None, bint use_tiles=True):
    cdef Decoder decoder = Decoder()
    decoder.keep, decoder.buffers, decoder.allocate = [], [b""], allocate
    cdef Records records = borrow_records(offsets, data, decoder.keep)
    decoder.records, decoder.sequences, decoder.discover = records, sequences, wanted is None
    cdef int64_t size = records.offsets[records.count] - records.offsets[0]
    decoder.max_cells = max_cells or FREE_CELLS + CELLS_PER_INPUT_BYTE * size
    decoder.table.seed = SEED
    decoder.add_column(Key(NULL, -1, False), False)
    cdef int32_t number
    cdef bytes name
    for name, is_list, kind in wanted or ():
        if not NO_KIND <= kind <= INT64:
            raise ValueError("unknown kind")
        decoder.keep.append(name)
        number = decoder.look_up(Key(<const uint8_t*><const char*>name, len(name), is_list), True)
        decoder.columns[number].kind = kind

    try:
        with nogil:
            decoder.decode_all(use_tiles)
    except (Malformed, WrongKind):
        if not decoder.in_tile:
            raise
        # A tile goes by columns, so it does not know which record is the first at fault.
        return decode_records(offsets, data, wanted, sequences, allocate, max_cells, False)

    columns = []
    for number in range(decoder.count):
        if decoder.columns[number].last_row >= 0:
            columns.append(decoder.export_column(&decoder.columns[number]))
    return columns


def first_other_message(offsets, data):
    keep = []
    cdef Records records = borrow_records(offsets, data, keep)
    cdef int64_t row = 0
    with nogil:
        while row < records.count and not is_other_message(record_at(records, row)):
            prefetch(records.data + records.offsets[min(row + 8, records.count)])
            row += 1
    return row if row < records.count else None


def count_features(offsets, data):
    keep = []
    cdef Records records = borrow_records(offsets, data, keep)
    cdef Cursor record, entries, entry
    cdef int64_t row, count = 0
    for row in range(records.count):
        record = record_at(records, row)
        while take_field(&record, &entries) in (FEATURES_TAG, FEATURE_LISTS_TAG):
            while take_field(&entries, &entry) == ENTRY_TAG:
                count += 1
    return count
