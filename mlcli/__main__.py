from mlcli.cli import main
from mlcli.cli.startup import keep_imports_frozen


def run_standalone() -> None:
    """The entry point of `mlcli` and `python -m mlcli`. A script that registers its own classes calls `main`."""
    keep_imports_frozen()
    main()


if __name__ == "__main__":
    run_standalone()
