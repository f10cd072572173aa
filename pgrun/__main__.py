import sys

if __name__ == "__main__":
    if not sys.flags.safe_path:
        del sys.path[0]  # the working directory, which `python -m` opens to every import

    from pgrun.cli.main import run_and_exit

    run_and_exit()
