"""Takes Python rows and lists apart into columns, one level of nesting at a time.

A column keeps its values in a group for each class, with the position of each value:

    {"a": 7}, {"a": None}, {"a": 2.5}, {"a": 9}   ->   a: int    7 9   at 0 3
                                                          float  2.5   at 2

The groups of bool, int, float, str and bytes have Arrow's layout, and the others are lists. None is
in no group, so a row costs only what it holds. This judges no value: the caller knows the schema.
"""

cimport cython
from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_Resize
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_GET_SIZE
from cpython.dict cimport PyDict_Next
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.object cimport PyObject
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy

from .buffers cimport copy_bytes, prefetch, store64

from numpy import number as numpy_number

cdef extern from "Python.h":
    int Py_EnterRecursiveCall(const char* where) except -1
    void Py_LeaveRecursiveCall()

cdef enum:
    POINTER_BYTES = 16  # what `size_of` counts for any value, beside its contents

cdef tuple NUMBERS = (int, float, numpy_number)


@cython.final
cdef class Growing:
    """Bytes that are appended to a bytearray."""

    cdef bytearray owner
    cdef uint8_t* start
    cdef int64_t size, capacity

    cdef inline uint8_t* claim(self, int64_t size) except NULL:
        if self.size + size >= self.capacity:
            self.resize(2 * (self.size + size) + 64)
        self.size += size
        return self.start + self.size - size

    cdef inline int add(self, int64_t number) except -1:
        store64(self.claim(8), number)
        return 0

    cdef int resize(self, int64_t capacity) except -1:
        if self.owner is None:
            self.owner = bytearray()
        PyByteArray_Resize(self.owner, capacity)
        self.start, self.capacity = <uint8_t*>PyByteArray_AS_STRING(self.owner), capacity
        return 0

    cdef bytearray take(self):
        """Hands the bytes over, and starts again with none."""
        self.resize(self.size)
        taken, self.owner, self.size, self.capacity = self.owner, None, 0, 0
        return taken


@cython.final
cdef class Group:
    cdef object python_class
    cdef Growing positions, data, ends
    cdef list objects  # None if the values are in `data`

    def __cinit__(self, python_class, bint holds_objects):
        self.python_class, self.objects = python_class, [] if holds_objects else None
        self.positions, self.data, self.ends = Growing(), Growing(), Growing()
        self.ends.add(0)

    cdef inline int add_bytes(self, const char* start, int64_t size) except -1:
        copy_bytes(self.data.claim(size), <const uint8_t*>start, size)
        return self.ends.add(self.data.size)


@cython.final
cdef class Column:
    cdef object key
    cdef int64_t first  # the first position that has the key, even with None
    cdef dict groups
    cdef Group last  # Neighbours mostly share their class, which spares a look-up.
    cdef int64_t successor  # the number of the column that came next in the last row

    def __cinit__(self, key, int64_t first):
        self.key, self.first, self.groups = key, first, {}

    cdef inline Group group_at(self, int64_t position, python_class, bint holds_objects):
        cdef Group group = self.last
        if group is None or group.python_class is not python_class or holds_objects != (group.objects is not None):
            group = self.groups.get((python_class, holds_objects))
            if group is None:
                group = self.groups[python_class, holds_objects] = Group(python_class, holds_objects)
            self.last = group
        group.positions.add(position)
        return group

    cdef int add(self, int64_t position, value) except -1:
        """An int over 64 bits, or a str that is not Unicode, stays an object."""
        cdef int overflows
        cdef int64_t whole
        cdef double real
        cdef Py_ssize_t size
        cdef const char* text
        if value is None:
            return 0
        if type(value) is int:
            whole = PyLong_AsLongLongAndOverflow(value, &overflows)
            if not overflows:
                return self.group_at(position, int, False).data.add(whole)
        elif type(value) is float:
            real = PyFloat_AS_DOUBLE(value)
            memcpy(&whole, &real, 8)
            return self.group_at(position, float, False).data.add(whole)
        elif type(value) is str:
            try:
                text = PyUnicode_AsUTF8AndSize(value, &size)
            except UnicodeEncodeError:
                pass
            else:
                return self.group_at(position, str, False).add_bytes(text, size)
        elif type(value) is bytes:
            return self.group_at(position, bytes, False).add_bytes(PyBytes_AS_STRING(value), PyBytes_GET_SIZE(value))
        elif type(value) is bool:
            self.group_at(position, bool, False).data.claim(1)[0] = value is True
            return 0
        self.group_at(position, type(value), True).objects.append(value)
        return 0

    cdef list take(self):
        cdef Group group
        return [
            (group.python_class, group.positions.take(), group.objects, group.data.take(), group.ends.take())
            for group in self.groups.values()
        ]


@cython.final
cdef class Columns:
    """The column of each key, in the order in which the keys were met."""

    cdef list ordered
    cdef dict numbers
    cdef Column last
    cdef int64_t most_keys

    def __cinit__(self, int64_t most_keys):
        self.most_keys = most_keys
        self.last = Column(object(), 0)  # It stands before the first key, and no row has it.
        self.ordered, self.numbers = [self.last], {}

    cdef inline int add(self, int64_t row, key, value) except -1:
        # Rows mostly have the very same key objects, in the same order.
        cdef Column column = <Column>self.ordered[self.last.successor]
        if column.key is not key:
            number = self.numbers.get(key)
            if number is None:
                if len(self.numbers) > self.most_keys:
                    return 0
                number = self.numbers[key] = len(self.ordered)
                self.ordered.append(Column(key, row))
            self.last.successor, column = number, <Column>self.ordered[number]
        self.last = column
        return column.add(row, value)


cdef inline void fetch_values(dict row) noexcept:
    """Asks the memory for all of a row's values at once, or each would be waited for in turn."""
    cdef Py_ssize_t place = 0
    cdef PyObject* value
    while PyDict_Next(row, &place, NULL, &value):
        prefetch(value)
        prefetch(<uint8_t*>value + 56)  # a short string's text


def split_rows(list rows, reader_of, int64_t most_keys):
    cdef Columns columns = Columns(most_keys)
    cdef Column column
    cdef int64_t position, index
    python_class = reader = None
    for position, row in enumerate(rows):
        if type(row) is not python_class:
            python_class = type(row)
            reader = reader_of(python_class)
        if python_class is dict:
            fetch_values(<dict>row)
            for key, value in (<dict>row).items():
                columns.add(position, key, value)
        elif type(reader) is tuple:
            index = 0
            for value in row:
                if index == len(<tuple>reader):
                    break
                columns.add(position, (<tuple>reader)[index], value)
                index += 1
        else:
            for key, value in reader(row).items():
                columns.add(position, key, value)
    return [(column.key, column.first, column.take()) for column in columns.ordered[1:]]


def join_lists(lists):
    cdef Column items = Column(None, 0)
    cdef Growing offsets = Growing()
    cdef int64_t count = 0
    offsets.add(0)
    for own in lists:
        for item in own:
            items.add(count, item)
            count += 1
        offsets.add(count)
    return offsets.take(), items.take()


cdef inline int64_t value_size(value, size_of_other) except -1:
    if value is None or type(value) is int or type(value) is float or type(value) is bool:
        return POINTER_BYTES
    if isinstance(value, (str, bytes)):
        return POINTER_BYTES + len(value)
    Py_EnterRecursiveCall(" while measuring a row")
    try:
        return POINTER_BYTES + contents_size(value, size_of_other)
    finally:
        Py_LeaveRecursiveCall()


cdef int64_t contents_size(value, size_of_other) except -1:
    cdef int64_t size = 0
    if type(value) is dict:
        fetch_values(<dict>value)
        for item in (<dict>value).values():
            size += value_size(item, size_of_other)
        return size
    if not isinstance(value, (list, tuple)):
        return 0 if isinstance(value, NUMBERS) else size_of_other(value)
    # A subclass may be a row, such as a NamedTuple, whose first value says nothing of the others.
    if (type(value) is list or type(value) is tuple) and value and isinstance(value[0], NUMBERS):
        return POINTER_BYTES * len(value)
    for item in value:
        size += value_size(item, size_of_other)
    return size


def size_of(value, size_of_other):
    return value_size(value, size_of_other)
