# Keeps the garbage collector, and so any finalizer, out of a section that runs no Python code.

cdef extern from "Python.h":
    """
    /* From Python 3.12, making an object starts no collection. */
    #if PY_VERSION_HEX < 0x030C0000
    #define pause_collector() PyGC_Disable()
    #else
    #define pause_collector() 0
    #endif
    """
    bint pause_collector()  # whether to resume it
    int resume_collector "PyGC_Enable"()
