"""The layouts of DLPack 1 and of its table of C functions, as far as tokmap uses them."""

from cpython.object cimport PyObject
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t


cdef enum:
    MAJOR_VERSION = 1
    CPU_DEVICE = 1
    FLOAT_CODE = 2
    BFLOAT_CODE = 4


cdef struct TensorView:
    char* data
    int32_t device_type
    int32_t device_id
    int32_t ndim
    uint8_t code
    uint8_t bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides  # in elements
    uint64_t byte_offset


cdef struct OwnedTensor:
    uint32_t version[2]
    void* context
    void (*release)(void*) noexcept nogil
    uint64_t flags
    TensorView view


cdef struct Exchange:
    uint32_t version[2]
    void* unused[3]
    int (*adopt)(OwnedTensor*, PyObject**) except -1
    int (*look_at)(PyObject*, TensorView*) except -1
