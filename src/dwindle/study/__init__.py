"""The paper's network, data and experiments: what `dwindle train` and `dwindle study` run."""
