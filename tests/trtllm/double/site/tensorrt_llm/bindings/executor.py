from tensorrt_llm._double import loop as _loop
from tensorrt_llm._double import surface as _surface
from tensorrt_llm._double import values as _values

for _symbol, _entry in _surface.SYMBOLS.items():
    if _entry["module"] == __name__:
        _name = _entry["name"]
        _kind = _surface.generate(_symbol, getattr(_loop if _name == "Executor" else _values, _name, _surface.Record))
        if "." not in _name:
            globals()[_name] = _kind
