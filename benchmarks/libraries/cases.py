"""What the programs share. A program takes callbacks and a fault's name, and returns its model."""

PROGRAMS = {}
QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def program(library, **faults):
    """Register a program, with the check that should report each fault that it can plant."""

    def register(function):
        function.library, function.faults = library, faults
        PROGRAMS[function.__name__] = function
        return function

    return register
