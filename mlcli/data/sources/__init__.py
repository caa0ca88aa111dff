"""The data sources, and readers for their file formats. `mlcli.data.config` registers and exports the sources."""
