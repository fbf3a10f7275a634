"""Does completions over HTTP, beside a server that it starts or with one that is running."""
