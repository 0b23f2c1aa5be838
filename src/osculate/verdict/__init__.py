"""The stopping test, the certificate, and the check of given derivatives."""
