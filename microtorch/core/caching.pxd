cdef int note_write(array) except -1
