from enginehouse.cli import main

main()
