from uwcql.cli import main

main()
