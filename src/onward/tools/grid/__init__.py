"""Trains a grid of settings: `onward train --multirun`."""
