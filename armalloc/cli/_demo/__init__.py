"""The pipeline that `armalloc demo` runs.

photograph.jpg is the United States Navy's portrait of Grace Hopper, in the public domain, as
matplotlib ships it.
"""

from pathlib import Path

PHOTOGRAPH = Path(__file__).with_name("photograph.jpg")
