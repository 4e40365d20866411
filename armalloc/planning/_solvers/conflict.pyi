from typing import final

@final
class Conflict: ...
