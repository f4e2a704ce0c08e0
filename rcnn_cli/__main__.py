"""`python -m rcnn_cli` is `rcnn`."""

from rcnn_cli.commands.main import main

if __name__ == "__main__":
    main()
