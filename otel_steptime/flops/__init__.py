"""What MFU needs: a step's FLOPs, and the precision in which they are done."""
