"""Speed and memory targets, each a ratio measured side by side. Run one on an idle machine."""
