# Taking messages from a pyzmq socket by libzmq's own calls. pyzmq would make an object for each frame.

cdef struct ZmqMessage:
    uint64_t[8] opaque

cdef struct Zmq:
    int (*open)(ZmqMessage*) noexcept nogil
    int (*receive)(ZmqMessage*, void*, int) noexcept nogil
    int (*get)(ZmqMessage*, int) noexcept nogil
    char* (*data)(ZmqMessage*) noexcept nogil
    size_t (*size)(ZmqMessage*) noexcept nogil
    int (*close)(ZmqMessage*) noexcept nogil

cdef enum:
    ZMQ_DONTWAIT = 1
    ZMQ_MORE = 1
    ZMQ_SRCFD = 2

cdef Zmq LIBZMQ


cdef bint find_libzmq() except -1:
    """The very copy that pyzmq is linked with. False if it has another backend."""
    import ctypes
    cdef size_t[6] addresses
    try:
        library = ctypes.CDLL(sys.modules["zmq.backend.cython._zmq"].__file__)
        for i, name in enumerate(("init", "recv", "get", "data", "size", "close")):
            addresses[i] = ctypes.cast(getattr(library, f"zmq_msg_{name}"), ctypes.c_void_p).value
    except (KeyError, OSError, AttributeError):
        return False
    memcpy(&LIBZMQ, addresses, sizeof(Zmq))
    return True


def receive_messages(socket, Py_ssize_t most, size_t most_bytes):
    if socket.closed or (LIBZMQ.open == NULL and not find_libzmq()):
        return plain.receive_messages(socket, most, most_bytes)
    cdef void* source = <void*><size_t>socket.underlying
    cdef list runs = [], run = None, frames = []
    cdef bytes topic = None
    cdef char* data
    cdef size_t size, total = 0
    cdef int descriptor = -1, last_descriptor = -1
    cdef bint is_empty = False
    cdef ZmqMessage frame
    LIBZMQ.open(&frame)
    try:
        while frames or (most > 0 and total < most_bytes):
            if LIBZMQ.receive(&frame, source, ZMQ_DONTWAIT) < 0:
                if errno == EINTR:
                    continue
                if errno == EAGAIN:
                    is_empty = True
                    break
                raise sys.modules["zmq"].ZMQError(errno)
            data, size = LIBZMQ.data(&frame), LIBZMQ.size(&frame)
            total += size
            if frames:
                frames.append(data[:size] if size else b"")
            else:
                descriptor = LIBZMQ.get(&frame, ZMQ_SRCFD)
                if run is None or descriptor != last_descriptor or not is_text(topic, data, size):
                    run, topic, last_descriptor = [], data[:size] if size else b"", descriptor
                    runs.append((run, descriptor))
                frames.append(topic)
                run.append(frames)
            if not LIBZMQ.get(&frame, ZMQ_MORE):
                frames, most = [], most - 1
    finally:
        LIBZMQ.close(&frame)
    return runs, is_empty
