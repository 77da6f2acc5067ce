"""Removes work that Triton's interpreter repeats or discards, which is about half of its time. No result changes."""

import dataclasses


def speed_up():
    from triton.runtime import interpreter

    # It computes an overflow check for every integer operation, and then asserts it only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches all of `triton.language` again whenever a kernel calls a function. Once a launch is enough for each
    # module of kernels.
    patch_lang, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_lang_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch_lang(function)

    def fresh_launch(self, *arguments, **options):
        patched.clear()
        return launch(self, *arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_lang_once, fresh_launch
