"""The scripts that generate the manual's reference, output and screenshots."""
