"""Images: from files to three splits of pixels."""
