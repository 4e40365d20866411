"""Lets Python handle a fatal signal first, yet never lets the process outlive it for long."""

from libc.signal cimport SIG_DFL, SIGALRM, sighandler_t, signal
from posix.signal cimport kill, sigaction, sigaction_t
from posix.unistd cimport alarm, getpid


cdef extern from "Python.h":
    int Py_AddPendingCall(int (*function)(void*) except -1, void* argument)

cdef enum:
    # Python runs a handler only between bytecodes, so it may be kept waiting by a long call into C.
    GRACE_SECONDS = 3

cdef sighandler_t pythons_handler
cdef int received
cdef list pending = []


def has_default_action(int number):
    """Unlike `signal.getsignal`, this knows of the handlers of C libraries."""
    cdef sigaction_t action
    sigaction(number, NULL, &action)
    return <sighandler_t>action.sa_handler == SIG_DFL


def set_deadline_for(int number):
    """Call it after `signal.signal`. The handler has a few seconds to start."""
    global pythons_handler
    cdef sigaction_t action
    sigaction(number, NULL, &action)
    pythons_handler, action.sa_handler = <sighandler_t>action.sa_handler, on_signal
    sigaction(number, &action, NULL)


def extend_deadline(unsigned seconds):
    alarm(seconds)


cdef void on_signal(int number) noexcept nogil:
    global received
    if not received:
        received = number
        signal(SIGALRM, die)
        alarm(GRACE_SECONDS)
    pythons_handler(number)


cdef void die(int _alarm) noexcept nogil:
    signal(received, SIG_DFL)
    kill(getpid(), received)


def call_in_main_thread(function):
    """Soon. Only that thread may set a signal's handler."""
    pending.append(function)
    Py_AddPendingCall(call_pending, NULL)


cdef int call_pending(void* _argument) except -1:
    while pending:
        pending.pop()()
    return 0
