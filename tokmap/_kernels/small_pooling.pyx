"""A whole pooling call on a small array, where checks in Python would cost more than the work.

Anything unusual, right or wrong, is left to the general way, which words the errors. Tensors come
and go through DLPack's C functions, several times quicker than through NumPy.
"""

import sys

import numpy as np

from tokmap._kernels.pooling import FORMATS, REDUCERS

from cpython.buffer cimport PyBUF_STRIDES, PyBUF_WRITABLE, PyObject_GetBuffer
from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from cpython.ref cimport Py_DECREF
from libc.stdint cimport int64_t, uintptr_t
from libc.stdlib cimport free, malloc

from tokmap._kernels.dlpack cimport (
    BFLOAT_CODE,
    CPU_DEVICE,
    FLOAT_CODE,
    MAJOR_VERSION,
    Exchange,
    OwnedTensor,
    TensorView,
)
from tokmap._kernels.pooling cimport CheckedPlan, Job, Options
from tokmap._kernels.pooling_loops cimport BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Format, Reducer


cdef enum:
    MOST_AXES = 8
    MOST_ELEMENTS = 1 << 18


cdef struct Axes:
    Py_ssize_t shape[MOST_AXES]
    Py_ssize_t strides[MOST_AXES]


# The elements follow it in one block, which torch frees.
cdef struct NewTensor:
    OwnedTensor owned
    int64_t shape[MOST_AXES]
    int64_t strides[MOST_AXES]


cdef object ndarray = np.ndarray, new_array = np.empty
cdef dict modules = sys.modules
cdef dict REDUCER_OF = {name: number for number, name in enumerate(REDUCERS)}
cdef dict FORMAT_OF = {np.dtype(FORMATS[each]): each for each in (FLOAT16, FLOAT32, FLOAT64)}
cdef object Tensor = None, is_tracing
cdef dict forward_ad
cdef const Exchange* exchange = NULL


cdef bint is_plain_tensor(values) except -1:
    global Tensor, is_tracing, forward_ad, exchange
    if Tensor is None and type(values) is getattr(modules.get("torch"), "Tensor", None):
        torch = modules["torch"]
        is_tracing = getattr(torch._C, "_is_tracing", torch.jit.is_tracing)  # without its wrapper
        forward_ad = vars(torch.autograd.forward_ad)
        capsule = getattr(type(values), "__dlpack_c_exchange_api__", None)
        if PyCapsule_IsValid(capsule, "dlpack_exchange_api"):
            exchange = <const Exchange*>PyCapsule_GetPointer(capsule, "dlpack_exchange_api")
        Tensor = type(values)
    return (
        type(values) is Tensor
        and exchange != NULL
        and exchange.version[0] == MAJOR_VERSION
        and exchange.look_at != NULL
        and forward_ad.get("_current_level", 0) < 0  # so no tensor has a tangent
        and not is_tracing()
        and not values.requires_grad
        and not values.is_neg()
    )


cdef int read_tensor(tensor, TensorView* view, Axes* axes, Py_buffer* source) except -2:
    """Describe its memory as a buffer. Returns its format, or -1."""
    cdef int i
    cdef double elements = 1
    try:
        exchange.look_at(<PyObject*>tensor, view)
    except RuntimeError:  # sparse, nested, or without memory of its own, as under vmap
        return -1
    if view.device_type != CPU_DEVICE or view.ndim > MOST_AXES:
        return -1
    source.buf, source.itemsize = view.data + view.byte_offset, view.bits // 8
    if <uintptr_t>source.buf == <uintptr_t>tensor.storage_offset() * source.itemsize:
        return -1  # its storage has no memory, as under functionalize
    source.ndim, source.shape, source.strides = view.ndim, axes.shape, axes.strides
    for i in range(view.ndim):
        axes.shape[i], axes.strides[i] = view.shape[i], view.strides[i] * source.itemsize
        elements *= view.shape[i]
    if elements > MOST_ELEMENTS:
        return -1
    source.len = <Py_ssize_t>elements * source.itemsize
    if view.code == FLOAT_CODE:
        return FLOAT16 if view.bits == 16 else FLOAT32 if view.bits == 32 else FLOAT64
    return BFLOAT16 if view.code == BFLOAT_CODE else -1


cdef object new_tensor(TensorView like, Py_buffer* target):
    cdef NewTensor* block = <NewTensor*>malloc(sizeof(NewTensor) + 64 + target.len)
    cdef PyObject* tensor
    cdef int i
    if block == NULL:
        raise MemoryError
    for i in range(target.ndim):
        block.shape[i], block.strides[i] = target.shape[i], target.strides[i] // target.itemsize
    target.buf = like.data = <char*>(block + 1) + (-<uintptr_t>(block + 1)) % 64
    like.shape, like.strides, like.byte_offset = block.shape, block.strides, 0
    block.owned.version[0], block.owned.version[1] = MAJOR_VERSION, 0
    block.owned.context, block.owned.release, block.owned.flags = NULL, free, 0
    block.owned.view = like
    exchange.adopt(&block.owned, &tensor)
    result = <object>tensor
    Py_DECREF(result)
    return result


cdef CheckedPlan fitting(plan, const Py_buffer* source, int axis):
    """The plan for the kernels, if its rows are as many and as long as the source's."""
    cdef tuple lengths = plan.length_range
    if not 0 < axis < source.ndim:
        return None
    if not <Py_ssize_t>lengths[0] == source.shape[axis] == <Py_ssize_t>lengths[1]:
        return None
    cdef CheckedPlan checked = plan.checked
    return checked if checked.texts == source.shape[0] else None


cdef bint lay_out_result(Job job, int axis, Axes* axes) noexcept:
    """Give the job's target its shape, and say whether that is small and not empty."""
    cdef Py_buffer* target = &job.target
    cdef int i
    target.ndim, target.shape, target.strides = job.source.ndim, axes.shape, axes.strides
    target.len = target.itemsize = job.source.itemsize
    for i in reversed(range(target.ndim)):
        axes.shape[i], axes.strides[i] = job.source.shape[i], target.len
        if i == axis:
            axes.shape[i] = job.plan.most_groups
        elif i == axis + 1 and job.keys is not None:
            axes.shape[i] = job.keys.most_groups
        target.len *= axes.shape[i]
        if not 0 < target.len <= MOST_ELEMENTS * target.itemsize:
            return False
    return True


cdef int number_of(reducer) except -2:
    return REDUCER_OF.get(reducer, -1) if type(reducer) is str else -1


def pool_small(values, fill, axis, plan, reducer, keys=None, key_reducer="sum", renormalize=False):
    """What `pool` returns or, with `keys` and an axis of -2, `pool_attention`. Else None."""
    cdef bint is_array = type(values) is ndarray
    cdef int format, reduces = number_of(reducer), key_reduces = number_of(key_reducer)
    cdef TensorView view
    cdef Axes source_axes, target_axes
    if not (
        type(fill) in (int, float)
        and type(axis) is int
        and -MOST_AXES <= axis <= MOST_AXES
        and min(reduces, key_reduces) >= 0
        and (is_array or is_plain_tensor(values))
    ):
        return None
    cdef Job job = Job.__new__(Job)
    if is_array:
        format = FORMAT_OF.get(values.dtype, -1)
        if format >= 0:
            PyObject_GetBuffer(values, &job.source, PyBUF_STRIDES)
    else:
        format = read_tensor(values, &view, &source_axes, &job.source)
    if format < 0 or job.source.ndim > MOST_AXES or not (
        0 < job.source.len <= MOST_ELEMENTS * job.source.itemsize
    ):
        return None

    cdef int place = axis
    place += job.source.ndim if place < 0 else 0
    job.plan = fitting(plan, &job.source, place)
    job.keys = None if keys is None else fitting(keys, &job.source, place + 1)
    if job.plan is None or (job.keys is None) != (keys is None):
        return None
    if not lay_out_result(job, place, &target_axes):
        return None
    if is_array:
        result = new_array([size for size in target_axes.shape[:job.source.ndim]], values.dtype)
        PyObject_GetBuffer(result, &job.target, PyBUF_STRIDES | PyBUF_WRITABLE)
    else:
        result = new_tensor(view, &job.target)
    job.lay_out(
        Options(
            <Format>format, fill, False, place, <Reducer>reduces, <Reducer>key_reduces, renormalize
        )
    )
    job.write_lines(0, job.lines)
    return result
