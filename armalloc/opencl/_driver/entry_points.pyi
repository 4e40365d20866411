import ctypes

loader: ctypes.CDLL
