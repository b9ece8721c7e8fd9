"""`watch`: `watcher` hooks the steps, `reading` measures one, and `replay` tries it again on a copy."""
