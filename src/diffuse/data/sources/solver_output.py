"""Moved to `diffuse.data.readers.npy`."""

from diffuse.data.readers.npy import SolverOutput as SolverOutput
from diffuse.data.readers.npy import open_solver_output as open_solver_output
from diffuse.data.readers.npy import write_record as write_record
