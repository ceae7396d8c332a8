"""Triton's interpreter patches the language again at each call of a device function, which takes half of its time."""


def patch_once_a_launch():
    from triton.runtime import interpreter

    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    # What is patched depends on what a function's module has imported.
    modules = set()

    def patch(function):
        if function.__module__ in modules:
            return None
        modules.add(function.__module__)
        return patch_language(function)

    def launch_afresh(*arguments, **keywords):
        modules.clear()
        return launch(*arguments, **keywords)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch, launch_afresh
