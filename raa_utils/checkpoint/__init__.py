"""checkpoint.pt: what it holds, how it is written, and how it is applied to a new process."""
