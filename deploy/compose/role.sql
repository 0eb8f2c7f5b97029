\getenv password APP_PASSWORD
CREATE ROLE app LOGIN PASSWORD :'password';
