"""Everything that knows Flower: its options, and the pages and buttons that are added to it."""
