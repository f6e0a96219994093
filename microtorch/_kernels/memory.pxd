cdef char* allocate(size_t size) except NULL
cdef void release(void* data) noexcept
