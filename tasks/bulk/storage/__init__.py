"""What a run keeps on disk, so that it can resume: its output, its journal and its index of rows."""
