"""`python -m dotseg`, as torchrun starts it."""

from dotseg.launch.cli import run

if __name__ == "__main__":
    run()
