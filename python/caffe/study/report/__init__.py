"""The statistics of a study, and the page that shows them."""
