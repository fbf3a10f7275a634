"""The one chart. A caller picks two axes and lists its series, and `drawing` does the rest."""
