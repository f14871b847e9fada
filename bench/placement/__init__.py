"""Step time on the lab where Paceline places a job, against everywhere else that it could go."""
