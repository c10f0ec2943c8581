# Judges bytes whose values are not needed: whether protobuf would parse them, and whether they
# belong to another message. wire.pxd draws the layout.

from libc.stdint cimport int64_t, uint64_t

from .buffers cimport load64
from .wire cimport *


# What the body of a field is. The three lists have the numbers of their kinds.
cdef enum:
    UNKNOWN_FIELD = 0
    BYTES_LIST = 1
    FLOAT_LIST = 2
    INT64_LIST = 3
    RECORD = 4
    FEATURES = 5
    FEATURE_LISTS = 6
    ENTRY = 7
    LIST_ENTRY = 8
    STEPS = 9
    FEATURE = 10
    NAME = 11
    PACKED_FLOATS = 12
    PACKED_VARINTS = 13
    ANY_BYTES = 14


# What a record shows of its type, as bits.
cdef enum:
    HAS_VALUES = 1
    HAS_UNKNOWN_FIELDS = 2
    IS_OTHER_MESSAGE = 4


cdef enum:
    MAX_VARINT_BYTES = 10


cdef inline int inner_part(int part, int64_t tag) noexcept nogil:
    """Returns what the field with this tag is, inside a message that is `part`."""
    if part == FEATURE:
        return tag >> 3 if tag & 7 == DELIMITED and tag >> 3 <= INT64 else UNKNOWN_FIELD
    if part == BYTES_LIST:
        return ANY_BYTES if tag == LIST_TAG else UNKNOWN_FIELD
    if part == FLOAT_LIST:
        return PACKED_FLOATS if tag == LIST_TAG else UNKNOWN_FIELD
    if part == INT64_LIST:
        return PACKED_VARINTS if tag == LIST_TAG else UNKNOWN_FIELD
    if part == STEPS:
        return FEATURE if tag == STEP_TAG else UNKNOWN_FIELD
    if part == ENTRY:
        return NAME if tag == KEY_TAG else FEATURE if tag == VALUE_TAG else UNKNOWN_FIELD
    if part == LIST_ENTRY:
        return NAME if tag == KEY_TAG else STEPS if tag == VALUE_TAG else UNKNOWN_FIELD
    if part == FEATURES:
        return ENTRY if tag == ENTRY_TAG else UNKNOWN_FIELD
    if part == FEATURE_LISTS:
        return LIST_ENTRY if tag == ENTRY_TAG else UNKNOWN_FIELD
    if tag == FEATURES_TAG:
        return FEATURES
    return FEATURE_LISTS if tag == FEATURE_LISTS_TAG else UNKNOWN_FIELD


cdef inline bint is_valid(Cursor body, int part) noexcept nogil:
    """Returns whether protobuf would parse these bytes as `part`."""
    if part == ANY_BYTES or part == UNKNOWN_FIELD:
        return True
    if part == PACKED_FLOATS:
        return (body.end - body.at) & 3 == 0
    if part == PACKED_VARINTS:
        return are_whole_varints(body)
    if part == NAME:
        return is_utf8(body)
    return is_valid_message(body, part)


cdef inline bint is_valid_message(Cursor message, int part) noexcept nogil:
    cdef Cursor body
    cdef int64_t tag
    while message.at < message.end:
        tag = take_field(&message, &body)
        if tag < 0 or not is_valid(body, inner_part(part, tag)):
            return False
    return True


cdef inline bint are_whole_varints(Cursor run) noexcept nogil:
    """Returns whether a packed run ends with a varint's last byte, and has none too long."""
    cdef uint64_t ends
    cdef int64_t unfinished = 0  # the bytes since a varint ended
    if run.end - run.at <= MAX_VARINT_BYTES:
        return run.at == run.end or run.end[-1] < 0x80
    while run.end - run.at >= 8:
        ends = ~load64(run.at) & 0x8080808080808080ULL
        unfinished += trailing_zeros(ends) >> 3 if ends else 8
        if unfinished >= MAX_VARINT_BYTES:
            return False
        if ends:
            unfinished = leading_zeros(ends) >> 3
        run.at += 8
    while run.at < run.end and unfinished < MAX_VARINT_BYTES:
        unfinished = unfinished + 1 if run.at[0] & 0x80 else 0
        run.at += 1
    return unfinished == 0


cdef inline bint is_utf8(Cursor text) noexcept nogil:
    while text.at < text.end and text.at[0] < 0x80:
        text.at += 1
    if text.at == text.end:
        return True
    with gil:
        try:
            (<const char*>text.at)[:text.end - text.at].decode("utf-8")
        except UnicodeDecodeError:
            return False
        return True


cdef inline bint is_nested_entry(Cursor name) noexcept nogil:
    """Returns whether the name of an entry with no value is itself an entry.

    A message that holds Examples, such as a ranking list, has them one level too deep. protobuf
    then takes each whole feature for a name, if its bytes happen to be UTF-8.
    """
    cdef Cursor part
    if name.at == name.end or take_field(&name, &part) != KEY_TAG:
        return False
    return take_field(&name, &part) == VALUE_TAG and name.at == name.end


cdef inline int signs_of(Cursor message, int part) noexcept nogil:
    """Returns the bits for what a message shows. Each map is read only up to its first values."""
    cdef Cursor body, name = Cursor(NULL, NULL)
    cdef int64_t tag
    cdef int inner, signs = 0
    cdef bint has_value = False
    while message.at < message.end and (part == RECORD or not signs & HAS_VALUES):
        tag = take_field(&message, &body)
        if tag < 0:
            return IS_OTHER_MESSAGE
        inner = inner_part(part, tag)
        if inner == UNKNOWN_FIELD:
            signs |= HAS_UNKNOWN_FIELDS
        elif inner == NAME:
            name = body
        else:
            has_value = True
            signs |= HAS_VALUES if part == FEATURE else signs_of(body, inner)
            if part == RECORD and signs == HAS_VALUES:  # Whatever follows, it has features.
                break
    return IS_OTHER_MESSAGE if not has_value and is_nested_entry(name) else signs


cdef inline bint is_other_message(Cursor record) noexcept nogil:
    """Returns whether a record is plainly neither an Example nor a SequenceExample.

    protobuf skips the fields that it does not know, so it reads many messages as an empty
    Example. A record that has such fields and no values is taken for one of those.
    """
    cdef int signs = signs_of(record, RECORD)
    return signs & IS_OTHER_MESSAGE or signs == HAS_UNKNOWN_FIELDS
