# Sourced by the other scripts: goes to the project's root, and puts a Python with rcnn and its tools on the PATH.
cd "$(dirname "$0")/.."
if ! cmp -s pyproject.toml .venv/installed.toml; then
    [ -d .venv ] || "${PYTHON:-python$(cat .python-version)}" -m venv .venv
    # Compiling every file of every library would double the wait. Python compiles the few that are imported.
    echo "Installing into .venv. With PyTorch, this takes a few minutes the first time." >&2
    .venv/bin/python -m pip install --quiet --disable-pip-version-check --no-compile --editable ".[dev]" >&2
    cp pyproject.toml .venv/installed.toml
fi
unset PYTHONDONTWRITEBYTECODE  # or every process would compile PyTorch again
PATH="$PWD/.venv/bin:$PATH"
