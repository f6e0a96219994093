"""`python -m microtorch script.py` runs a PyTorch program on microtorch."""

from microtorch._stand_in.launcher import main

if __name__ == "__main__":
    main()
