"""What the runtime's parts share once the job is joined, and the seams at which they meet."""
