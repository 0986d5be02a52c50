from gencheck.cli import main

main()
