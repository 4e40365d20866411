from importlib.util import find_spec

# The interpreter, whose schema also builds the models, has wheels for few platforms.
collect_ignore_glob = [] if find_spec("tflite_micro") else ["test_*.py"]
