"""The routes that report on the gateway itself: health probes, metrics and `/info`."""
