"""What several packages share. This file imports nothing, as `ferrax --help` must stay light."""
