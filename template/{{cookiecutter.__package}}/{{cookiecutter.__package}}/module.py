{{ starter(cookiecutter.task, "module.py") -}}
