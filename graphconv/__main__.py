"""The entry point of `python -m graphconv`, which torchrun also uses to start the CLI."""

from graphconv.cli import main

if __name__ == "__main__":
    main()
