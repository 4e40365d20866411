# Tells in one read whether a dict may have been edited. Before Python 3.12 each dict has a version.
# From then on, one count covers all the dicts that the including module watches.

from libc.stdint cimport uint64_t


cdef extern from *:
    """
    #if PY_VERSION_HEX < 0x030C0000
    #define armalloc_start_watching()
    #define armalloc_watch(dict) 0
    #define armalloc_edition(dict) (((PyDictObject*)(dict))->ma_version_tag)
    #else
    static uint64_t armalloc_edits;
    static int armalloc_watcher = -1;

    static int armalloc_count_edit(PyDict_WatchEvent event, PyObject* d, PyObject* k, PyObject* v) {
        if (event != PyDict_EVENT_ADDED && event != PyDict_EVENT_DEALLOCATED) armalloc_edits++;
        return 0;
    }

    static void armalloc_start_watching(void) {
        armalloc_watcher = PyDict_AddWatcher(armalloc_count_edit);
        if (armalloc_watcher < 0) PyErr_Clear();  /* there are few; then every look says "edited" */
    }

    #define armalloc_watch(dict) (armalloc_watcher < 0 ? 0 : PyDict_Watch(armalloc_watcher, dict))
    #define armalloc_edition(dict) (armalloc_watcher < 0 ? ++armalloc_edits : armalloc_edits)
    #endif
    """
    void start_watching "armalloc_start_watching"()
    int watch "armalloc_watch"(dict watched) except -1
    uint64_t edition "armalloc_edition"(dict watched)  # differs once a value is changed or removed
