"""One module per tracker."""
