"""Streaming statistics, and the numeric routines that detectors share."""
