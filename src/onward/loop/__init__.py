"""The parts of the step boundary that `Run` is made of."""
