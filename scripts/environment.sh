# Sourced by the other scripts: goes to the project's root, and puts a Python with rcnn and its tools on the PATH.
cd "$(dirname "$0")/.."
if ! cmp -s pyproject.toml .venv/installed.toml; then
    [ -d .venv ] || "${PYTHON:-python$(cat .python-version)}" -m venv .venv
    echo "Installing into .venv. With PyTorch, this takes a few minutes the first time." >&2
    .venv/bin/python -m pip install --quiet --disable-pip-version-check --editable ".[dev]" >&2
    cp pyproject.toml .venv/installed.toml
fi
PATH="$PWD/.venv/bin:$PATH"
