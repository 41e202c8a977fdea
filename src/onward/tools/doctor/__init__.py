"""`onward doctor` checks on a user's machine what the tests cannot. `doctor.py` runs the checks."""
