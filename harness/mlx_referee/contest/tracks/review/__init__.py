"""What every review shares: the files, the reviewer with its tools, and the judgement."""
